"""Run folders: their files, their checkpoints, and the migration of earlier formats."""
