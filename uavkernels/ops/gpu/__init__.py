"""What the GPU back ends of all ops share."""
