"""The engine, which advances the rows of a trial table. docs/architecture.md follows a run."""
