"""Running kernels, whatever they compute: tables on a device, building, launching and replay."""
