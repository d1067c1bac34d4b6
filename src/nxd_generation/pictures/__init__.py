"""From the pictures of a chat to a vision model's inputs. Only `files` and `album` need Pillow."""
