"""Training: an epoch's examples, the loss on them, the jitted steps, and the loop."""
