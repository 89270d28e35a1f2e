"""Tables as panels: data frames, CSV, xlsx and Parquet."""
