"""From users' files to one recording of events and counts. `files.read_files` takes these steps in turn.

1. `opening` (with `json_lines`) finds the files and makes a `table` of untyped cells from each.
2. `reshape` turns wide and long counts into a row for each arm.
3. `columns` gives each column its role, by the names that `headers` knows and by the user's `options`.
4. `parsing` types the columns, with `cells` for times and numbers and `fields` for `where` and `segments`.
5. `shapes` decides what each table's rows are.
6. `collect` makes them events, or with `counts`, `totals` and `batches` whole batches.

`plausibility` stops any of these where a column could be read in two ways.
"""
