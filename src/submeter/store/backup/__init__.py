"""An installation as one archive, which fits either database and either file store. Everything here blocks."""
