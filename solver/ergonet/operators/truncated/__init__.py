"""The transition matrix restricted to retained states and their large entries."""
