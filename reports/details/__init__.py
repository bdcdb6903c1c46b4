"""What lies below the first screen of a report, as plain data: tables, threats, queries and provenance."""
