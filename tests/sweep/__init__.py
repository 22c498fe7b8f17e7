"""A seeded random sweep of fastglm at its default settings.

A source of tables (`random_tables`, `real_tables`) draws a `Case`, and `options` gives it a penalty. One of
the `jobs` hands it to fastglm and lists the optima that fastglm claims. `verdicts` puts each claim to
`checker`, which shares no code with fastglm.
"""
