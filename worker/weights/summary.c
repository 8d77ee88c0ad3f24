#include "worker/weights/summary.h"

#include <stdio.h>

// Sets of names are JSON objects, which keep their keys in order.

// Where the part of a name begins that is its `which`th number, from 0; or NULL.
static const char *find_number(const char *name, int which) {
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        const size_t digits = strspn(dot + 1, "0123456789");
        if (digits > 0 && dot[1 + digits] == '.' && which-- == 0)
            return dot + 1;
    }
    return NULL;
}

static int number_at(const json_t *numbers, size_t index) {
    return (int)json_integer_value(json_array_get(numbers, index));
}

// Such as "0-3,6".
static void tell_numbers(FILE *out, const json_t *numbers) {
    const size_t count = json_array_size(numbers);
    for (size_t first = 0, last = 0; first < count; first = ++last) {
        while (last + 1 < count && number_at(numbers, last + 1) == number_at(numbers, last) + 1)
            last++;
        fprintf(out, "%s%d", first > 0 ? "," : "", number_at(numbers, first));
        if (last > first)
            fprintf(out, "-%d", number_at(numbers, last));
    }
}

// Puts the numbers in the place of the pattern's "#", if it has one. The caller owns the result.
static char *fill_pattern(const char *pattern, const json_t *numbers) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    const int head = (int)strcspn(pattern, "#");
    const bool several = json_array_size(numbers) > 1;
    fprintf(out, "%.*s%s", head, pattern, several ? "{" : "");
    tell_numbers(out, numbers);
    fprintf(out, "%s%s", several ? "}" : "", pattern + head + (pattern[head] == '#'));
    fclose(out);
    return text;
}

// Joins the names that differ only in their `which`th number. It takes the set, and gives another.
static json_t *fold(json_t *names, int which) {
    json_t *patterns = json_object(), *folded = json_object(), *value;
    const char *key;
    json_object_foreach (names, key, value) {
        const char *number = find_number(key, which);
        char *pattern = number ? xprintf("%.*s#%s", (int)(number - key), key, strchr(number, '.'))
                               : xstrdup(key);
        if (!json_object_get(patterns, pattern))
            json_object_set_new(patterns, pattern, json_array());
        if (number)
            json_array_append_new(json_object_get(patterns, pattern),
                                  json_integer(strtol(number, NULL, 10)));
        free(pattern);
    }
    json_object_foreach (patterns, key, value) {
        char *name = fill_pattern(key, value);
        json_object_set_new(folded, name, json_null());
        free(name);
    }
    json_decref(patterns);
    json_decref(names);
    return folded;
}

static void tell_modules(FILE *out, json_t *modules) {
    json_t *names = fold(fold(json_incref(modules), 1), 0), *value; // experts, and then layers
    const char *name, *separator = " ";
    json_object_foreach (names, name, value) {
        fprintf(out, "%s%s", separator, name);
        separator = ", ";
    }
    json_decref(names);
}

char *summarize_formats(Weight *const *weights, size_t count, const char *between) {
    json_t *formats = json_object(), *modules;
    for (size_t i = 0; i < count; i++) {
        const char *format = weights[i]->format.name;
        if (!json_object_get(formats, format))
            json_object_set_new(formats, format, json_object());
        json_object_set_new(json_object_get(formats, format), weights[i]->module, json_null());
    }
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length);
    const char *format, *separator = "";
    json_object_foreach (formats, format, modules) {
        fprintf(out, "%s%s:", separator, format);
        tell_modules(out, modules);
        separator = between;
    }
    json_decref(formats);
    fclose(out);
    return text;
}
