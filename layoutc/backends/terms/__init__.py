"""What all backends share for patterns whose pairs the device decides."""
