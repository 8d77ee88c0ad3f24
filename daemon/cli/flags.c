#include "daemon/cli/flags.h"

#include <errno.h>
#include <jansson.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/log.h"
#include "common/number.h"

enum { MAX_NAME = 64 };

void usage_error(const char *command, const char *format, ...) {
    va_list args;
    va_start(args, format);
    fprintf(stderr, "rouse %s: ", command);
    vfprintf(stderr, format, args);
    fprintf(stderr, "\nSee `rouse %s --help`.\n", command);
    va_end(args);
    exit(2);
}

static _Noreturn void print_help(const Command *command) {
    printf("usage: rouse %s\n\n%s\n\n", command->usage, command->summary);
    for (const Flag *flag = command->flags; flag->name; flag++)
        printf("  --%s%s%s%s%s\n        %s\n", flag->name, flag->alias ? ", " : "",
               flag->alias ? flag->alias : "", flag->value ? " " : "",
               flag->value ? flag->value : "", flag->help);
    exit(0);
}

static bool is_choice(const char *choices, const char *value) {
    for (const char *at = choices; *at; at += *at == '|') {
        const size_t length = strcspn(at, "|");
        if (strlen(value) == length && strncmp(at, value, length) == 0)
            return true;
        at += length;
    }
    return false;
}

static bool store_number(const Flag *flag, const char *value) {
    static const char suffixes[] = "kmgtKMGT";
    char *end;
    double number = strtod(value, &end);
    if (flag->kind == FLAG_SIZE && strcmp(value, "auto") == 0) {
        number = -1;
        end += strlen(end);
    }
    const char *suffix =
        flag->kind == FLAG_SIZE && *end && end != value ? strchr(suffixes, *end) : NULL;
    if (suffix) {
        const int index = (int)(suffix - suffixes);
        number = round(number * pow(index < 4 ? 1000 : 1024, index % 4 + 1));
        end++;
    }
    if (end == value || *end || !(number >= flag->min && number <= flag->max) ||
        (flag->kind != FLAG_NUMBER && number != floor(number)))
        return false;
    if (flag->kind == FLAG_INT)
        *(int *)flag->target = (int)number;
    else if (flag->kind == FLAG_SIZE)
        *(int64_t *)flag->target = (int64_t)number;
    else
        *(double *)flag->target = number;
    return true;
}

static void store(const char *command, const Flag *flag, const char *value) {
    if (flag->kind == FLAG_STRINGS || flag->kind == FLAG_WORDS) {
        VEC_PUSH((Strings *)flag->target, value);
    } else if (flag->kind == FLAG_STRING || flag->kind == FLAG_CHOICE) {
        if (flag->kind == FLAG_CHOICE && !is_choice(flag->value, value))
            usage_error(command, "--%s is \"%s\", but must be one of %s", flag->name, value,
                        flag->value);
        *(const char **)flag->target = value;
    } else if (flag->kind == FLAG_LONG) {
        char *end;
        errno = 0;
        *(int64_t *)flag->target = strtoll(value, &end, 10);
        if (end == value || *end || errno)
            usage_error(command, "--%s is \"%s\", but must be a whole number of 64 bits",
                        flag->name, value);
    } else if (!store_number(flag, value)) {
        usage_error(command, "--%s is \"%s\", but must be a %snumber from %.15g to %.15g",
                    flag->name, value, flag->kind == FLAG_NUMBER ? "" : "whole ", flag->min,
                    flag->max);
    }
}

// The command line, and the flag on it that is being read.
typedef struct {
    const char *command;
    char **next, **end;
    char name[MAX_NAME];  // with its dashes, and with dashes for underscores
    const char *attached; // the value after =, or NULL
    bool negated;         // by --no-
    Text passed_over;     // the names, for the log
} Parser;

// A negative number is a value.
static bool is_flag(const char *word) {
    return word[0] == '-' && word[1] && !strchr("0123456789.", word[1]);
}

static bool is_named(Parser *parser, const char *name, FlagKind kind, const char *alias) {
    const char *given = parser->name;
    parser->negated =
        kind == FLAG_SWITCH && strncmp(given, "--no-", 5) == 0 && strcmp(given + 5, name) == 0;
    const size_t length = kind == FLAG_JSON ? strcspn(given, ".") : strlen(given);
    return parser->negated ||
           (length == strlen(name) + 2 && strncmp(given, "--", 2) == 0 &&
            strncmp(given + 2, name, length - 2) == 0) ||
           (alias && strcmp(given, alias) == 0);
}

static const char *take_value(Parser *parser, const char *name, FlagKind kind) {
    if (kind == FLAG_SWITCH && parser->attached)
        usage_error(parser->command, "--%s takes no value; its opposite is --no-%s", name, name);
    if (kind == FLAG_SWITCH)
        return parser->negated ? "off" : "on";
    if (parser->attached)
        return parser->attached;
    if (parser->next == parser->end || (kind == FLAG_WORDS && is_flag(*parser->next)))
        usage_error(parser->command, "--%s needs a value", name);
    return *parser->next++;
}

static bool has_more_words(const Parser *parser, FlagKind kind) {
    return kind == FLAG_WORDS && !parser->attached && parser->next < parser->end &&
           !is_flag(*parser->next);
}

// The flag's word may go on with a path of keys. A last key that ends in + adds to a list.
static void store_json(Parser *parser, const Flag *flag) {
    const char *word = parser->next[-1], *text = take_value(parser, flag->name, flag->kind);
    json_error_t syntax;
    json_t **root = flag->target, *value = json_loads(text, JSON_DECODE_ANY, &syntax);
    json_t *object = *root = *root ? *root : json_object();
    const size_t length = strcspn(word, "="), name_length = MIN(strcspn(word, "."), length);
    if (name_length == length) {
        if (!value)
            usage_error(parser->command, "--%s must be a JSON object: %s", flag->name, syntax.text);
        if (json_object_update_recursive(object, value) != 0)
            usage_error(parser->command, "--%s must be a JSON object", flag->name);
        json_decref(value);
        return;
    }
    char *path = xprintf("%.*s", (int)(length - name_length - 1), word + name_length + 1),
         *rest = path;
    char *key = strsep(&rest, ".");
    const bool appends = word[length - 1] == '+';
    for (; rest; key = strsep(&rest, ".")) {
        if (!json_is_object(json_object_get(object, key)))
            json_object_set_new(object, key, json_object());
        object = json_object_get(object, key);
    }
    int fault = 0;
    if (appends) {
        key[strlen(key) - 1] = '\0';
        if (!json_is_array(json_object_get(object, key)))
            json_object_set_new(object, key, json_array());
        char *items = xstrdup(text);
        for (rest = items; rest;)
            fault |= json_array_append_new(json_object_get(object, key),
                                           json_string(strsep(&rest, ",")));
        free(items);
        json_decref(value);
    } else {
        fault = json_object_set_new(object, key, value ? value : json_string(text));
    }
    free(path);
    if (fault)
        usage_error(parser->command, "--%s must be UTF-8", flag->name);
}

static bool read_own(Parser *parser, const Flag *flag) {
    while (flag->name && !is_named(parser, flag->name, flag->kind, flag->alias))
        flag++;
    if (!flag->name)
        return false;
    if (flag->kind == FLAG_JSON) {
        store_json(parser, flag);
        return true;
    }
    const char *value = take_value(parser, flag->name, flag->kind);
    if (flag->kind == FLAG_WORDS)
        ((Strings *)flag->target)->count = 0;
    if (flag->kind == FLAG_SWITCH)
        *(bool *)flag->target = !parser->negated;
    else
        store(parser->command, flag, value);
    while (has_more_words(parser, flag->kind))
        store(parser->command, flag, *parser->next++);
    return true;
}

static _Noreturn void refuse(const Parser *parser, const ForeignFlag *flag) {
    const bool has_neutral = flag->kind != FLAG_SWITCH && *flag->neutral;
    usage_error(parser->command, "--%s%s is not supported%s%s%s%s", parser->negated ? "no-" : "",
                flag->name, has_neutral ? ", except as " : "", has_neutral ? flag->neutral : "",
                flag->advice ? "; " : "", flag->advice ? flag->advice : "");
}

static bool pass_over(Parser *parser, const ForeignFlag *flag) {
    // vLLM sets one key of a JSON value with `--name.key VALUE`, and takes -O3 for `-O 3`.
    char *name = parser->name;
    name[strcspn(name, ".")] = '\0';
    if (name[1] == 'O' && name[2] >= '0' && name[2] <= '9') {
        parser->attached = parser->next[-1] + 2;
        name[2] = '\0';
    }
    while (flag->name && !is_named(parser, flag->name, flag->kind, flag->alias))
        flag++;
    if (!flag->name)
        return false;
    if (flag->neutral && !*flag->neutral)
        refuse(parser, flag);
    const char *value = take_value(parser, flag->name, flag->kind);
    if (flag->kind != FLAG_SWITCH && !parser->attached && is_flag(value))
        usage_error(parser->command, "--%s needs a value", flag->name);
    if (flag->neutral && !is_choice(flag->neutral, value))
        refuse(parser, flag);
    while (has_more_words(parser, flag->kind))
        parser->next++;
    VEC_PUSH(&parser->passed_over, ' ');
    VEC_APPEND(&parser->passed_over, name, strlen(name));
    return true;
}

// Levenshtein's distance, except that the end of `known` is cheap to leave out, since people
// abbreviate.
static double distance(const char *given, const char *known) {
    const size_t length = strlen(given), known_length = strlen(known);
    int row[MAX_NAME];
    for (size_t i = 0; i <= length; i++)
        row[i] = (int)i;
    double best = INFINITY;
    for (size_t k = 0; k < known_length; k++) {
        int diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            const int replace = diagonal + (given[i - 1] != known[k]);
            diagonal = row[i];
            row[i] = MIN(row[i], row[i - 1]) + 1;
            row[i] = MIN(row[i], replace);
        }
        best = fmin(best, row[length] + 0.03 * (double)(known_length - k - 1));
    }
    return best;
}

static const char *nearest_flag(const Command *command, const char *given) {
    given += strspn(given, "-");
    const char *best = "help";
    for (const Flag *flag = command->flags; flag->name; flag++)
        if (distance(given, flag->name) < distance(given, best))
            best = flag->name;
    for (const ForeignFlag *flag = command->passed_over; flag && flag->name; flag++)
        if (distance(given, flag->name) < distance(given, best))
            best = flag->name;
    return best;
}

static void read_flag(Parser *parser, const Command *command, const char *word) {
    const size_t length = strcspn(word, "=");
    snprintf(parser->name, sizeof parser->name, "%.*s", (int)length, word);
    for (char *c = parser->name; (c = strchr(c, '_'));)
        *c = '-';
    parser->attached = word[length] ? word + length + 1 : NULL;
    if (!read_own(parser, command->flags) &&
        !(command->passed_over && pass_over(parser, command->passed_over)))
        usage_error(parser->command, "unknown flag %.*s; the nearest is --%s", (int)length, word,
                    nearest_flag(command, parser->name));
}

void flags_parse(const Command *command, int argc, char **argv) {
    Parser parser = {argv[0], argv + 1, argv + argc};
    bool flags_ended = false, has_operand = false;
    while (parser.next < parser.end) {
        const char *word = *parser.next++;
        if (flags_ended || !is_flag(word)) {
            if (!command->operand || has_operand)
                usage_error(argv[0], "unexpected argument \"%s\"", word);
            *command->operand = word;
            has_operand = true;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            print_help(command);
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
        } else {
            read_flag(&parser, command, word);
        }
    }
    if (parser.passed_over.count > 0)
        log_info("these flags have no effect here:%.*s", (int)parser.passed_over.count,
                 parser.passed_over.items);
    VEC_FREE(&parser.passed_over);
}
