"""Time stepping of analog networks, and the detection of fixed points and cycles."""
