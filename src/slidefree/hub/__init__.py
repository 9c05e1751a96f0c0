"""Model folders: made from other formats, and sent to the Hub."""
