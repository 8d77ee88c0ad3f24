#include "common/build_id.h"

#include <elf.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "common/number.h"

static bool read_at(int file, void *data, size_t bytes, size_t offset) {
    return pread(file, data, bytes, (off_t)offset) == (ssize_t)bytes;
}

static void search_notes(BuildId *id, int file, const Elf64_Phdr *segment) {
    struct {
        Elf64_Nhdr header;
        char owner[4];
        uint8_t hash[8];
    } note;
    for (size_t at = 0;
         at < segment->p_filesz && read_at(file, &note, sizeof note, segment->p_offset + at);) {
        if (note.header.n_type == NT_GNU_BUILD_ID && memcmp(note.owner, "GNU", 4) == 0)
            for (size_t i = 0; i < sizeof note.hash; i++)
                snprintf(id->text + 2 * i, 3, "%02x", note.hash[i]);
        at += sizeof note.header + ROUND_UP((size_t)note.header.n_namesz, 4) +
              ROUND_UP((size_t)note.header.n_descsz, 4);
    }
}

BuildId build_id_of(const char *path) {
    BuildId id = {""};
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return id;
    Elf64_Ehdr header;
    Elf64_Phdr segment;
    if (read_at(file, &header, sizeof header, 0) && memcmp(header.e_ident, ELFMAG, SELFMAG) == 0)
        for (size_t i = 0; i < header.e_phnum; i++)
            if (read_at(file, &segment, sizeof segment, header.e_phoff + i * sizeof segment) &&
                segment.p_type == PT_NOTE)
                search_notes(&id, file, &segment);
    close(file);
    return id;
}
