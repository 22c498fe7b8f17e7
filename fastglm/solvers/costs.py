"""What work costs, in rough nanoseconds on one core. Costs choose among routes, and never set accuracy."""
