"""Count the words of a corpus, on threads or a cluster, with checkpoints."""
