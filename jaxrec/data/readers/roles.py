"""Selects the column of each role (user, item, time, order, rating, basket and event type) by its name."""

import re
from collections.abc import Sequence

from jaxrec.common.errors import JaxrecError
from jaxrec.data.options import DataConfig

# The default names of each role, in groups of descending priority. Two matches in one group are ambiguous.
_DEFAULT_NAMES = {
    "user": ["user customer reviewer visitor client member", "username uid"],
    "item": ["item product movie article parentasin", "asin sku iid"],
    "time": [
        "timestamp unixreviewtime unixtime eventtime eventtimestamp datetime ordertime purchasetime",
        "date eventdate orderdate purchasedate invoicedate transactiondate createdat ts",
        "time",
    ],
    "order": [],
    "rating": ["rating overall", "stars score"],
    "basket": [
        "orderid",
        "invoiceid invoiceno invoicenum invoicenumber invoice",
        "basketid basket",
        "receiptid receiptno receiptnumber",
        "checkoutid cartid",
        "transactionid purchaseid",  # last, because these may identify a single row
    ],
    "event_type": [
        "eventtype eventstype behaviortype behaviourtype actiontype interactiontype",
        "eventname",
        "event behavior behaviour",
        "action",
    ],
}
# Less specific names, which are used only if a table has no default name for the role.
_FALLBACK_NAMES = {
    "user": ["userpseudo fullvisitor", "session"],
    "item": ["stockcode video track song book game venue aid itemids productids items"],
}
_OPTIONAL_ROLES = ("time", "order", "basket", "event_type")
# These are found among the columns that have no other role. A row or a request may lack them.
ANNOTATION_ROLES = ("basket", "event_type")


def normalize_name(name: str) -> str:
    """Removes case, punctuation and RecBole's type suffix: `User ID` and `user_id:token` both become `userid`."""
    return re.sub(r":(token|float)$|[\W_]", "", name.strip().lower())


def get_leaf_name(name: str) -> str:
    """Returns the last component of a dotted field name."""
    return name.rpartition(".")[2]


def get_parent_name(name: str) -> str:
    """Returns a dotted field name without its last component, or an empty string for a top-level column."""
    return name.rpartition(".")[0]


def find_named_columns(requested_name: str, names: Sequence[str]) -> list[str]:
    """Returns the exact match of `requested_name` in `names`, or else all matches after normalization."""
    if requested_name in names:
        return [requested_name]
    return [name for name in names if requested_name and normalize_name(name) == normalize_name(requested_name)]


def find_default_columns(role: str, names: Sequence[str]) -> list[str]:
    """Returns the highest-priority default names of `role` in `names`. `product_id` outranks `product`."""
    return _match_name_groups(role, names, _DEFAULT_NAMES[role])


def find_matching_columns(role: str, names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the matches of `data.ROLE_column` in `names`, or of the role's default names if that field is None."""
    requested_name = getattr(config, f"{role}_column")
    if requested_name is None:
        return find_default_columns(role, names) or _match_name_groups(role, names, _FALLBACK_NAMES.get(role, []))
    if requested_name == "" and role in _OPTIONAL_ROLES:  # disables the role, even if a column has an empty name
        return []
    return find_named_columns(requested_name, names)


def find_item_id_columns(names: Sequence[str], config: DataConfig) -> list[str]:
    """Returns the candidates for an item table's id column, which may have the name of the log's item column."""
    if config.item_id_column:
        return find_named_columns(config.item_id_column, names)
    log_names = [config.item_column, get_leaf_name(config.item_column)] if config.item_column else []
    default_names = find_default_columns("item", names)
    return (
        next(filter(None, (find_named_columns(log_name, names) for log_name in log_names)), [])
        or [name for name in default_names if normalize_name(name).endswith("id")]
        or find_named_columns("id", names)  # next to `id`, a column named `product` holds a title
        or default_names
        or _match_name_groups("item", names, _FALLBACK_NAMES["item"])
    )


def find_annotation_columns(role: str, names: Sequence[str], item_column: str, config: DataConfig) -> list[str]:
    """Returns the matches of `data.ROLE_column` for one of `ANNOTATION_ROLES`, or else those of its default names.

    A nested field matches by its leaf name if its parent contains `item_column`, as `orders.order_id` does for
    `orders.lines.sku`.
    """
    if getattr(config, f"{role}_column") == "":
        return []
    if matches := find_matching_columns(role, names, config) or find_default_columns(role, names):
        return matches
    fields = {get_leaf_name(name): name for name in names if item_column.startswith(f"{get_parent_name(name)}.")}
    return [fields[leaf_name] for leaf_name in find_default_columns(role, list(fields))]


def list_roles(config: DataConfig) -> list[str]:
    """Returns the roles for which every event needs a value if the table has the column."""
    roles = ["user", "item", "time", "order"]
    return roles if config.min_rating is None else [*roles, "rating"]


def require_unique_match(role: str, matches: Sequence[str], source: str) -> None:
    """Raises `JaxrecError` if several columns match `role`."""
    if len(matches) > 1:
        raise JaxrecError(f"{source}: the {role} could be in {matches[0]!r} or {matches[1]!r}. Set data.{role}_column.")


def choose_columns(names: Sequence[str], config: DataConfig, source: str) -> dict[str, str]:
    """Selects the column of each role.

    Args:
        names: The table's column names.
        config: Supplies the column names that are set explicitly.
        source: The table's name in error messages.

    Returns:
        The column name by role, without the optional roles that the table lacks. `ANNOTATION_ROLES` are optional
        even if their fields are set, because serving input need not have them.

    Raises:
        JaxrecError: If a role has several columns or a required role has none, if a column has two roles, or if the
            user and item columns are swapped.
    """
    columns = {}
    for role in list_roles(config):
        matches, requested_name = find_matching_columns(role, names, config), getattr(config, f"{role}_column")
        require_unique_match(role, matches, source)
        if matches:
            columns[role] = matches[0]
        elif requested_name or role not in _OPTIONAL_ROLES:
            expected = f"column {requested_name!r}" if requested_name else f"{role} column"
            raise JaxrecError(f"{source} has no {expected}, only {list(names)}. Set data.{role}_column to one of them.")
    if len(set(columns.values())) < len(columns):
        raise JaxrecError(f"{source}: one column is given two roles, in {columns}. Set a data.*_column for each.")
    if find_default_columns("item", [columns["user"]]) and find_default_columns("user", [columns["item"]]):
        raise JaxrecError(
            f"data.user_column is {columns['user']!r} and data.item_column is {columns['item']!r}, which look swapped."
        )

    # An order id may both identify and sort the baskets, but it is not a basket id if it serves as the user id.
    unused_names = [name for name in names if name not in (columns["user"], columns["item"])]
    for role in ANNOTATION_ROLES:
        matches = find_annotation_columns(role, unused_names, columns["item"], config)
        require_unique_match(role, matches, source)
        if matches:
            columns[role] = matches[0]
        unused_names = [name for name in unused_names if name not in columns.values()]
    return columns


def choose_annotation_column(
    role: str, names: Sequence[str], config: DataConfig, source: str, for_training: bool
) -> tuple[str | None, bool]:
    """Returns the column of one of `ANNOTATION_ROLES` or None, and whether `data.ROLE_column` names it.

    Raises:
        JaxrecError: In training, if that field names a column that is absent or has another role.
    """
    column, requested_name = choose_columns(names, config, source).get(role), getattr(config, f"{role}_column")
    is_explicit = bool(requested_name) and column in find_matching_columns(role, names, config)
    if for_training and requested_name and not is_explicit:
        raise JaxrecError(
            f"data.{role}_column is {requested_name!r}, but must name a column of {source} other than the user and "
            f"item columns. The columns are {list(names)}."
        )
    return column, is_explicit


def _match_name_groups(role: str, names: Sequence[str], groups: Sequence[str]) -> list[str]:
    for group in groups:
        for suffix in ("id", "") if role in ("user", "item") else ("",):
            group_names = {word + suffix for word in group.split()}
            if matches := [name for name in names if normalize_name(name) in group_names]:
                return matches
    return []
