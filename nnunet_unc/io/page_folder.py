"""The output folder of a page, which keeps a complete page from being replaced by one that lacks failed cases."""

from collections.abc import Collection, Mapping
from pathlib import Path

from nnunet_unc.errors import CasesFailedError
from nnunet_unc.io.output_folder import OutputFolder

_GROUP = "page"
_SHOWN = "shown"


class PageFolder(OutputFolder):
    """An `OutputFolder` whose marker notes which scans its page shows.

    Its methods take the `scan_code` of cases by name, and `failures`, the cause for each case that the new page lacks.
    """

    def _would_lose(self, failures: Collection[str]) -> bool:
        """Say whether the page that is there shows a case that has failed now. Up to 0.3.1, that was not noted."""
        earlier = self.note.get(_SHOWN)
        if earlier is None:
            return bool(failures and self.written(_GROUP))
        return any(case in earlier for case in failures)

    def keep_if_more_complete(self, page: str, scans: Mapping[str, str], failures: Mapping[str, str]) -> None:
        """Raise `CasesFailedError` if the file `page` should stay as it is.

        A page of other scans under the same names never stays, since it would be taken for one of these scans. So
        `scans` has those of the failed cases too, as far as they are known.
        """
        earlier = self.note.get(_SHOWN, {})
        is_of_other_scans = any(earlier.get(case, scan) != scan for case, scan in scans.items())
        if self._would_lose(failures) and not is_of_other_scans and (self.path / page).is_file():
            raise CasesFailedError(
                failures,
                f"{self.path / page} stays as it was, since a new page would lack them. Run the command again once "
                "they are mended, or choose another output folder",
            )

    def replace_page(
        self, files: Mapping[str, bytes], shown: Mapping[str, str], failures: Collection[str], stage: Path | None = None
    ) -> None:
        """Replace the page by these files and those in the folder `stage`. One that shows more is set aside."""
        self.publish(files, _GROUP, stage=stage, keep_earlier=self._would_lose(failures))
        self.write_note(self.note | {_SHOWN: dict(sorted(shown.items()))})
