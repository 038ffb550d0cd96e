"""One file for each schema version. A released file is never edited."""
