"""The settings that a user made, and that have no effect."""

from otafl_hw.config.conditions import unmet_condition
from otafl_hw.config.keys import by_key, chosen_keys, defaults
from otafl_hw.config.schema import Config


def unused_settings(config: Config, trains: bool = True) -> dict[str, str]:
    """Each such dotted key, with a reason such as "needs `data.partition: dirichlet`".

    Keys that share a cause have equal reasons. trains: False for a link measurement.
    What a preset sets is left out, and so are the defaults that a stored config spells out.
    """
    chosen, unused = chosen_keys(config), {}
    for key, value in by_key(config.model_dump(exclude_unset=True)).items():
        cleared = value is None and defaults().get(key) is None
        if key in chosen and not cleared:
            condition = unmet_condition(config, key, trains)
            if condition and not condition.expected:
                unused[key] = f"needs {condition.text}"
    return unused
