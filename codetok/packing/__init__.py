"""Pack documents into shards of fixed-length pretraining sequences, and read the shards."""
