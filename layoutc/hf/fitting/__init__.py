"""`fit`: chooses a pattern for each KV head of a pretrained decoder."""
