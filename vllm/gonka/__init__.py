"""Facts and rules of the Gonka network, which any feature may read."""
