"""A store on any SQL database: `store.SqlStore`, over a `database.Database`.

A commit loads the rows that its writes name, applies the writes to them in memory and in order,
and stores the difference with a few set-based statements. `session` defines the dialect.
"""
