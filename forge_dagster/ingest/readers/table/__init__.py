"""Finds the table in a CSV file or a sheet: its header, its body and its footer.

    Orchard survey                    preamble    left out, and said in the build
    Refreshed    2021-06-30
                                      gap
    Valley    Code    2019    2020    header
    Upper     UP       410     432    body
    Lower     LO        95
    Total              505     432    footer      left out, and said in the build
    1) Provisional

**Idea.** The body is the one part that can be recognised by itself, since its rows resemble each other. So it is
described first, and every other row is judged by how it differs from it.

1. `body.py` takes the well-filled rows of a sample, and notes which columns they use and which *kind* of cell each
   column holds: numbers, dates, codes or plain text. `rows.py` tells the kind of a cell.
2. `header.py` looks for the first row that fills those columns. It is the header unless it reads like the rows below
   it. Names that the source declares or has had before point to the header directly.
3. `footer.py` goes back from the end to the last row that reads like the body. The footer starts at the first line
   after that which is clearly a note or a total.

**Invariant.** A line is left out only on evidence, and never silently. If two lines could be the header, or none, the
file is refused with those lines and the setting that decides. A last line that is neither clearly a row nor clearly
a note stays a row, so a damaged one is an error like any other.
"""
