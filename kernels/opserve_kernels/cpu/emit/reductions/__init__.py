"""What the window kernel computes from the taps that it visits."""
