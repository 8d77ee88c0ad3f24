#include "common/log.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#include "common/clock.h"

static char process_name[32] = "rouse";

void open_standard_descriptors(void) {
    for (int descriptor = STDIN_FILENO; descriptor <= STDERR_FILENO; descriptor++)
        if (fcntl(descriptor, F_GETFD) < 0 && open("/dev/null", O_RDWR) != descriptor)
            exit(EXIT_FAILURE);
}

void log_set_name(const char *format, ...) {
    va_list args;
    va_start(args, format);
    vsnprintf(process_name, sizeof process_name, format, args);
    va_end(args);
}

void log_line(const char *level, const char *format, ...) {
    char message[2048];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);

    char line[4 * sizeof message + 128];
    const time_t now = time(NULL);
    struct tm local;
    size_t length = strftime(line, sizeof line, "%F %T", localtime_r(&now, &local));
    length += (size_t)sprintf(line + length, " %s %s: ", process_name, level);
    for (const unsigned char *c = (const unsigned char *)message; *c; c++) {
        const bool c1 = c[0] == 0xc2 && c[1] >= 0x80 && c[1] < 0xa0; // U+0080 to U+009F
        c += c1;
        if (c1 || *c < ' ' || *c == 0x7f)
            length += (size_t)sprintf(line + length, "\\x%02x", *c);
        else
            line[length++] = (char)*c;
    }
    line[length++] = '\n';
    fwrite(line, 1, length, stderr);
}

bool log_allows(LogQuota *quota) {
    enum { LINES = 10, SECONDS = 60 };
    if (quota->lines == 0 || clock_seconds() > quota->since + SECONDS)
        *quota = (LogQuota){clock_seconds()};
    if (quota->lines == LINES)
        log_warning("more refusals of this kind are not logged for up to a minute");
    quota->lines += quota->lines <= LINES;
    return quota->lines <= LINES;
}

ByteSize byte_size(size_t bytes) {
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 1024; unit++)
        value /= 1024;
    ByteSize size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit > 0, value, units[unit]);
    return size;
}
