"""The ways to run attention on a layout. Each is a module with `forward` and `backward`."""
