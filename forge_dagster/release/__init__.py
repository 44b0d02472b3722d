"""How a change gets into production, and back out.

    forge diff      diff.py       builds the change on a data branch, and compares it with production
    forge approve   approval.py   signs that report in a Git tag
    forge merge     approval.py   merges the approved commit into the mainline
    forge release   release.py    builds the commit on the side, and makes it production in one transaction
    forge rollback  rollback.py   restores the table states from before the release

Start at `diff.py`. The `compare_*` modules fill in its report, and `review_policy.py` says who may approve and merge.
"""
