"""Text output of the commands' JSON documents. Imported lazily, because rich is slow to import."""
