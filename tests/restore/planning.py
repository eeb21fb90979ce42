from restore.interface import Selection, open_catalogue
from restore.matching.planning import plan_request
from restore.request.items import from_items


def planned(source, wanted, options, destination=None):
    """The restore of a `Selection` or of a list of `Item`s, which has yet to start."""
    with open_catalogue(source, options, by_key=True) as catalogue:
        index = catalogue.index
        request = wanted.request(index) if isinstance(wanted, Selection) else from_items(index, wanted)
        return plan_request(catalogue, request, options, destination)
