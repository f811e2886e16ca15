"""Planning of multilingual training: the supported directions, their training data and their sampling ratios."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from hf_lowres.errors import UserError
from hf_lowres.methods.multilingual.config import MultilingualConfig
from hf_lowres.models.architectures.tokenization_spec import TokenizationSpec
from hf_lowres.models.manifest import get_adapter_names
from hf_lowres.text.languages import Direction


def compute_sampling_ratios(sizes: Sequence[int], temperature: float) -> list[float]:
    """Compute sampling ratios proportional to size^(1/T).

    Args:
        sizes: Number of pairs in each direction.
        temperature: T. The ratios are proportional to `sizes` at 1, and approach a uniform distribution as T grows.
    """
    weights = [(size / max(sizes)) ** (1 / temperature) for size in sizes]
    return [weight / sum(weights) for weight in weights]


class PivotRoute(NamedTuple):
    """Specifies how online back-translation generates synthetic pairs for a direction.

    Attributes:
        direction: Direction of the synthetic pairs.
        real_direction: Direction of the real pairs that supply the targets.
        generation_direction: Direction in which one side of the real pairs is translated to generate the sources.
        trained_directions: Directions that are trained on the synthetic pairs.
    """

    direction: Direction
    real_direction: Direction
    generation_direction: Direction
    trained_directions: list[Direction]


class DirectionPlan(NamedTuple):
    """The directions and adapters of a multilingual training run.

    Attributes:
        directions: All directions that the model will support, with the default direction first.
        trained_directions: Directions whose output training can change.
        zero_shot_directions: Trained directions without parallel data.
        pivot_routes: Routes that generate synthetic pairs for the zero-shot directions.
        new_adapters: Names of the adapters to create.
        trained_adapters: Names of the adapters to train.
    """

    directions: list[Direction]
    trained_directions: list[Direction]
    zero_shot_directions: list[Direction]
    pivot_routes: list[PivotRoute]
    new_adapters: list[str]
    trained_adapters: list[str]

    @classmethod
    def from_pair_counts(
        cls,
        pair_counts: Mapping[Direction, int],
        spec: TokenizationSpec,
        config: MultilingualConfig,
        default_direction: Direction | None,
    ) -> "DirectionPlan":
        """Create the plan, or raise `UserError` if `config` is inconsistent with the data.

        Args:
            pair_counts: Number of real pairs in each direction.
            spec: Tokenization spec of the initial model.
            config: Multilingual options.
            default_direction: Direction to list first.
        """
        directions = [*pair_counts, *_find_zero_shot_directions(pair_counts, spec, config)]
        directions.sort(key=lambda direction: direction != default_direction)

        adapters = _list_adapters(directions)
        new_adapters = [name for name in adapters if name not in spec.manifest.adapters] if config.adapters else []
        # With a frozen base, existing adapters stay frozen too, so that the other directions' output is unchanged.
        selected_adapters = list(dict.fromkeys([*new_adapters, *(config.only or ())]))
        trainable_adapters = adapters if config.train_base or not selected_adapters else selected_adapters
        for name in trainable_adapters:
            if name not in adapters:
                raise UserError(f"`only` has {name}, but the adapters are {', '.join(adapters)}.")
        trained_directions = [
            direction for direction in directions if set(get_adapter_names(direction)) & set(trainable_adapters)
        ]
        zero_shot_directions = [direction for direction in trained_directions if direction not in pair_counts]

        def has_required_adapters(direction: Direction) -> bool:
            return not config.adapters or set(get_adapter_names(direction)) <= set(adapters)

        def can_translate(direction: Direction) -> bool:
            return spec.can_translate(direction) and has_required_adapters(direction)

        real_directions = sorted(pair_counts, key=lambda direction: -pair_counts[direction])
        routes = find_pivot_routes(real_directions, zero_shot_directions, config.online, can_translate)
        routes = [route for route in routes if has_required_adapters(route.generation_direction)]
        if not routes and not set(trained_directions) & set(pair_counts):
            raise UserError(
                f"No real or synthetic pairs train {', '.join(trainable_adapters)}. Provide pairs in their languages."
            )
        synthetic_directions = [direction for route in routes for direction in route.trained_directions]
        adapters_with_data = _list_adapters([*pair_counts, *synthetic_directions])
        trained_adapters = [name for name in trainable_adapters if name in adapters_with_data or name in new_adapters]
        return cls(directions, trained_directions, zero_shot_directions, routes, new_adapters, trained_adapters)


def _list_adapters(directions: Sequence[Direction]) -> list[str]:
    return list(dict.fromkeys(name for direction in directions for name in get_adapter_names(direction)))


def _find_zero_shot_directions(
    real_directions: Collection[Direction], spec: TokenizationSpec, config: MultilingualConfig
) -> list[Direction]:
    """Return the directions without parallel data, including those that a model with adapters already supports."""
    known_directions = list(real_directions)
    if spec.manifest.adapters:
        known_directions += spec.manifest.directions
    sources, targets = (list(dict.fromkeys(side)) for side in zip(*known_directions, strict=True))
    if config.zero_shot is None:
        requested_directions = [Direction(src, tgt) for src in sources for tgt in targets if src != tgt]
    else:
        requested_directions = [*known_directions, *(Direction(src, tgt) for src, tgt in config.zero_shot)]
    languages = dict.fromkeys(sources + targets)
    for direction in requested_directions:
        for language in direction:
            if language not in languages:
                raise UserError(
                    f"zero_shot has {direction}, but no data is in {language}. The data has {', '.join(languages)}."
                )
    return [direction for direction in dict.fromkeys(requested_directions) if direction not in real_directions]


def find_pivot_routes(
    real_directions: Sequence[Direction],
    zero_shot_directions: Sequence[Direction],
    mode: str,
    can_translate: Callable[[Direction], bool],
) -> list[PivotRoute]:
    """Find the routes that generate synthetic pairs for the zero-shot directions.

    For a real pair (x, y), `paired` translates x into the third language in a supervised direction, so the result is
    accurate enough to also serve as a target. `target` translates y itself (Zhang et al., 2020), in a direction that is
    zero-shot as well. It is also the fallback when `paired` finds no supervised direction.

    Args:
        real_directions: Directions with parallel data, sorted by descending size.
        zero_shot_directions: Directions that need synthetic pairs.
        mode: `"none"`, `"paired"` or `"target"`.
        can_translate: Returns whether the initial model translates a direction that has no parallel data.
    """
    if mode == "none":
        return []
    routes = []
    data_directions = _add_reversed_directions(real_directions)
    for direction in _add_reversed_directions(zero_shot_directions):
        target_matches = [candidate for candidate in data_directions if candidate.tgt == direction.tgt]
        generation_directions = {
            match: Direction(match.src, direction.src) for match in target_matches if match.src != direction.src
        }
        usable_matches = [match for match, generation in generation_directions.items() if generation in real_directions]
        if not usable_matches:
            usable_matches = [match for match, generation in generation_directions.items() if can_translate(generation)]
        if usable_matches and mode == "paired":
            real_direction = usable_matches[0]
            trained_directions = [
                candidate for candidate in (direction, direction.reversed) if candidate in zero_shot_directions
            ]
            routes.append(
                PivotRoute(direction, real_direction, generation_directions[real_direction], trained_directions)
            )
        elif target_matches and direction in zero_shot_directions:
            routes.append(PivotRoute(direction, target_matches[0], direction.reversed, [direction]))
    return routes


def _add_reversed_directions(directions: Sequence[Direction]) -> list[Direction]:
    return list(dict.fromkeys([*directions, *(direction.reversed for direction in directions)]))
