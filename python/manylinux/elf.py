"""The two edits of an ELF file that patchelf cannot make. Neither moves a byte."""

import re
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable


def replace_paths(binary: Path, replacements: dict[str, str]) -> None:
    """In every C string, applies the replacements in their order, and pads what is left with zeros."""
    pairs = [(old.encode(), new.encode()) for old, new in replacements.items()]
    if longer := [old for old, new in pairs if len(new) > len(old)]:
        raise ValueError(f"there is no room to replace {longer}")

    def rewrite(match: re.Match[bytes]) -> bytes:
        text = match[0]
        for old, new in pairs:
            text = text.replace(old, new)
        return text.ljust(len(match[0]), b"\0")

    contents = binary.read_bytes()
    for old, _ in pairs:
        contents = re.sub(re.escape(old) + rb"[^\0]*", rewrite, contents)
    binary.write_bytes(contents)


def make_versions_private(binary: Path, prefixes: tuple[str, ...]) -> None:
    """Puts the symbol versions that start with a prefix in lower case, both where defined and where needed.

    GLIBCXX_3.4.32 says that the host's library must be that new. glibcxx_3.4.32 is met only by the bundled one.
    """
    contents = bytearray(binary.read_bytes())
    with binary.open("rb") as file:
        elf = ELFFile(file)
        strings = elf.get_section_by_name(".dynstr")["sh_offset"]

        def rename(name: str, name_offset: int, hash_offset: int) -> None:
            if name.startswith(prefixes):
                new = name.lower().encode()
                contents[strings + name_offset : strings + name_offset + len(new)] = new
                contents[hash_offset : hash_offset + 4] = ELFHashTable.elf_hash(new).to_bytes(4, "little")

        for section in elf.iter_sections("SHT_GNU_verdef"):
            offset = section["sh_offset"]
            for definition, names in section.iter_versions():
                own = next(names)
                rename(own.name, own["vda_name"], offset + 8)  # vd_hash follows four 16-bit fields.
                offset += definition["vd_next"]
        for section in elf.iter_sections("SHT_GNU_verneed"):
            offset = section["sh_offset"]
            for library, needs in section.iter_versions():
                entry = offset + library["vn_aux"]
                for need in needs:
                    rename(need.name, need["vna_name"], entry)  # vna_hash comes first.
                    entry += need["vna_next"]
                offset += library["vn_next"]
    binary.write_bytes(contents)
