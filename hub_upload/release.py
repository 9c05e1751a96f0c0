"""Publish every folder of a table with the columns `folder` and `name`. All are checked before any is sent.

python hub_upload/release.py ORG [--table repositories.csv] [--dry-run] [--public]
"""

import argparse
import sys
from pathlib import Path

import slidefree
from slidefree.tables import read_table


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("org", help="the user or organisation on the Hub")
    arguments.add_argument("--table", type=Path, default=Path(__file__).with_name("repositories.csv"))
    arguments.add_argument("--dry-run", action="store_true")
    arguments.add_argument("--public", action="store_true")
    options = arguments.parse_args()
    try:
        rows = read_table(options.table, ("folder", "name"))
        for dry_run in [True] if options.dry_run else [True, False]:
            for row in rows:
                if (folder := row.file("folder")) is None:
                    raise row.error("names no folder. Fill it in.")
                slidefree.publish(folder, repo=f"{options.org}/{row['name']}", public=options.public, dry_run=dry_run)
    except slidefree.InputError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
