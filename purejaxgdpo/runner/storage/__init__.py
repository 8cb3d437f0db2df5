"""Run folders: their files, their checkpoints, and the formats of earlier releases."""
