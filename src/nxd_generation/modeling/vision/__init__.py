"""Models that see: the tower that turns an image into embeddings, and how those enter the text model."""
