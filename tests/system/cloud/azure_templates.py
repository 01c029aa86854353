"""Works out an ARM template, with as much of its language as Ray's templates use."""

import json
import re
import uuid

_TOKEN = re.compile(r"'(?:[^']|'')*'|\w+|\S")
_TYPES = {
    "string": str,
    "securestring": str,
    "int": int,
    "bool": bool,
    "object": dict,
    "array": list,
}


class InvalidTemplate(Exception):
    pass


class _Names(dict):
    """ARM ignores the case of names."""

    def __init__(self, plain):
        super().__init__({name.lower(): value for name, value in plain.items()})

    def __getitem__(self, name):
        return super().__getitem__(name.lower())


class Template:
    """`find` gives the properties of a resource that exists, by its id or name."""

    def __init__(self, properties, group, find):
        self._template, self._group, self._find = properties["template"], group, find
        declared, given = self._template["parameters"], properties["parameters"]
        if unknown := given.keys() - declared.keys():
            raise InvalidTemplate(f"The template parameters {sorted(unknown)} are not valid.")
        self._parameters = _Names({name: self._value(name, given) for name in declared})
        self._index = None

    def resources(self):
        """Each with its id, and with nothing left to work out."""
        for resource in self._template["resources"]:
            for index in self._copies(resource):
                self._index = index
                if self._work_out(resource.get("condition", True)):
                    made = self._work_out({k: v for k, v in resource.items() if k != "copy"})
                    yield made | {"id": self._id(made["type"], made["name"])}

    def outputs(self):
        plain = {k: v for k, v in self._template["outputs"].items() if "copy" not in v}
        return self._work_out(plain)

    def _value(self, name, given):
        declared = self._template["parameters"][name]
        if name not in given and "defaultValue" not in declared:
            raise InvalidTemplate(f"The value for the template parameter '{name}' is not provided.")
        if name in given and not isinstance(given[name]["value"], _TYPES[declared["type"]]):
            raise InvalidTemplate(f"The template parameter '{name}' is not a {declared['type']}.")
        return given[name]["value"] if name in given else declared["defaultValue"]

    def _copies(self, resource):
        return range(self._work_out(resource.get("copy", {}).get("count", 1)))

    def _work_out(self, value):
        if isinstance(value, dict):
            return {self._work_out(key): self._work_out(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self._work_out(each) for each in value]
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            return self._expression(_TOKEN.findall(value[1:-1]))()
        return value

    def _expression(self, tokens):
        """Gives a function, since `if` works out only the branch that it takes."""
        first, arguments = tokens.pop(0), []
        if first.startswith("'") or first.isdigit():
            return lambda: int(first) if first.isdigit() else first[1:-1].replace("''", "'")
        while tokens.pop(0) != ")":
            if tokens[0] != ")":
                arguments.append(self._expression(tokens))
        steps = []
        while tokens and tokens[0] in ".[":
            if tokens.pop(0) == ".":
                steps.append(tokens.pop(0).__str__)
            else:
                steps.append(self._expression(tokens))
                tokens.pop(0)

        def value():
            if first == "if":
                return arguments[1 if arguments[0]() else 2]()
            result = self._functions()[first](*(each() for each in arguments))
            for step in steps:
                result = result[step()]
            return result

        return value

    def _functions(self):
        return {
            "concat": lambda *parts: "".join(map(str, parts)),
            "copyIndex": lambda: self._index,
            "createArray": lambda *items: list(items),
            "equals": lambda one, other: one == other,
            "greater": lambda one, other: one > other,
            "guid": lambda *parts: str(uuid.uuid5(uuid.NAMESPACE_URL, "".join(parts))),
            "json": json.loads,
            "length": len,
            "mod": lambda one, other: one % other,
            "not": lambda value: not value,
            "parameters": self._parameters.__getitem__,
            "reference": lambda name, version=None: self._find(name),
            "resourceGroup": lambda: self._group,
            "resourceId": self._id,
            "string": str,
            "subscriptionResourceId": lambda *parts: "/".join(parts),
            "variables": lambda name: self._work_out(_Names(self._template["variables"])[name]),
        }

    def _id(self, *parts):
        group = self._group["id"]
        if "/" not in parts[0]:
            group, parts = f"{group.rpartition('/')[0]}/{parts[0]}", parts[1:]
        namespace, *kinds = parts[0].strip("/").split("/")
        path = "/".join(f"{kind}/{name}" for kind, name in zip(kinds, parts[1:], strict=True))
        return f"{group}/providers/{namespace}/{path}"
