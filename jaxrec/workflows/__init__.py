"""Jobs that build components from a config and connect them."""
