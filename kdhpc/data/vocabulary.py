"""Whether two models mean the same by each token id."""

from pathlib import Path
from typing import Any

from kdhpc.errors import KdhpcError
from kdhpc.files import read_json

OTHER_TOKENIZER_FILES = ("vocab.json", "tokenizer.model", "vocab.txt", "tekken.json")
REMEDY = "Choose a student that has the teacher's tokenizer."


def require_same_vocabulary(teacher_tokenizer_folder: Path, student_folder: Path) -> None:
    """Heads may be padded to any size. A student that has no tokenizer of its own takes the teacher's."""
    teacher, student = _tokens(teacher_tokenizer_folder), _tokens(student_folder)
    if not teacher:
        raise KdhpcError(f"{teacher_tokenizer_folder} has no tokenizer files.")
    if student and student != teacher:
        ids = sorted(id for id in teacher.keys() | student.keys() if teacher.get(id) != student.get(id))
        meanings = [repr(tokens[ids[0]]) if ids[0] in tokens else "nothing" for tokens in (teacher, student)]
        raise KdhpcError(
            f"The teacher and the student {student_folder} have different vocabularies: {len(ids):,} ids differ. "
            f"The first, {ids[0]}, is {meanings[0]} to the teacher and {meanings[1]} to the student. {REMEDY}"
        )
    config = optional_json(student_folder / "config.json")
    size = config.get("text_config", {}).get("vocab_size") or config.get("vocab_size")
    # A text-only model may lack a row for its family's image placeholder, which no text becomes.
    settings = optional_json(teacher_tokenizer_folder / "tokenizer_config.json")
    placeholders = [settings.get(f"{medium}_token") for medium in ("image", "audio", "video")]
    needed = max(id for id, token in teacher.items() if token not in placeholders) + 1
    if size and size < needed:
        raise KdhpcError(
            f"The student {student_folder} has a vocabulary of {size:,} ids, and the teacher's tokenizer "
            f"uses {needed:,}. {REMEDY}"
        )


def optional_json(path: Path) -> dict[str, Any]:
    try:
        return read_json(path) if path.is_file() else {}
    except ValueError as error:
        raise KdhpcError(f"{path} is damaged: {error}") from None


def _tokens(folder: Path) -> dict[int, str]:
    saved = optional_json(folder / "tokenizer.json")
    if not saved:
        if not any((folder / name).is_file() for name in OTHER_TOKENIZER_FILES):
            return {}
        from kdhpc.data.encoder import load_tokenizer

        return {id: token for token, id in load_tokenizer(folder).get_vocab().items()}
    vocabulary = saved["model"]["vocab"]
    if isinstance(vocabulary, dict):
        tokens = {id: token for token, id in vocabulary.items()}
    else:
        tokens = {id: token for id, (token, _score) in enumerate(vocabulary)}
    tokens |= {token["id"]: token["content"] for token in saved.get("added_tokens", [])}
    added = optional_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    return tokens | {int(id): token["content"] for id, token in added.items()}
