#include "worker/weights/names.h"

#include <stdio.h>

void names_clear(Names *names) {
    Bundle *bundle = names->bundles;
    HASH_CLEAR(hh, names->bundles);
    while (bundle) {
        Bundle *next = bundle->hh.next;
        free(bundle->name);
        VEC_FREE(&bundle->parts);
        free(bundle);
        bundle = next;
    }
    VEC_FREE(&names->synonyms);
}

// The first of the choices that the name has, and where; or NULL.
static const char *find_choice(const char **place, const char *name, const char *const *choices) {
    for (; *choices; choices++) {
        *place = **choices == '.'                                 ? strstr(name, *choices)
                 : strncmp(name, *choices, strlen(*choices)) == 0 ? name
                                                                  : NULL;
        if (*place)
            return *choices;
    }
    return NULL;
}

bool names_is_extra(const Names *names, const char *name) {
    const char *place = strstr(name, ".layers.");
    const long layer = place ? strtol(place + strlen(".layers."), NULL, 10) : -1;
    if (layer >= names->first_extra_layer && layer - names->first_extra_layer < names->extra_layers)
        return true;
    return names->extras && find_choice(&place, tensor_name_unwrap(name).text, names->extras);
}

const char *names_choose(Names *names, const Checkpoint *checkpoint, const char *const *choices,
                         const char *usual) {
    size_t count = 0;
    const Tensor *tensors = checkpoint ? checkpoint_tensors(checkpoint, &count) : NULL;
    const char *chosen = NULL, *place;
    for (size_t i = 0; !chosen && i < count; i++)
        if (!names_is_extra(names, tensors[i].name))
            chosen = find_choice(&place, tensor_name_unwrap(tensors[i].name).text, choices);
    const Synonyms synonyms = {choices, chosen ? chosen : usual};
    VEC_PUSH(&names->synonyms, synonyms);
    return synonyms.chosen;
}

Bundle *names_add_bundle(Names *names, const char *name, Shape shape, Shape part_shape) {
    Bundle *bundle = NEW(Bundle);
    *bundle = (Bundle){xstrdup(name), shape, part_shape};
    HASH_ADD_KEYPTR(hh, names->bundles, bundle->name, strlen(bundle->name), bundle);
    return bundle;
}

TensorName names_respell(const Names *names, const char *name) {
    TensorName plain = tensor_name_unwrap(name);
    for (size_t i = 0; i < names->synonyms.count; i++) {
        const Synonyms *synonyms = &names->synonyms.items[i];
        const TensorName old = plain;
        const char *place, *found = find_choice(&place, old.text, synonyms->choices);
        if (found && snprintf(plain.text, sizeof plain.text, "%.*s%s%s", (int)(place - old.text),
                              old.text, synonyms->chosen, place + strlen(found)) < 0)
            return old;
    }
    return plain;
}

const Bundle *names_find_bundle(const Names *names, const char *name) {
    if (!names->bundles)
        return NULL;
    const TensorName plain = names_respell(names, name);
    Bundle *bundle;
    HASH_FIND_STR(names->bundles, plain.text, bundle);
    return bundle;
}

bool names_unbundle(Tensors *out, const Names *names, const Tensor *tensors, size_t count,
                    Error *err) {
    bool ok = true;
    for (const Tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        const Bundle *bundle = names_find_bundle(names, tensor->name);
        if (!bundle) {
            VEC_PUSH(out, *tensor);
            continue;
        }
        const bool splits = !bundle->repeats && shape_equal(&tensor->shape, &bundle->shape);
        if (!splits && !bundle->repeats)
            ok = ok && FAIL(err, CODE_INVALID_ARGUMENT,
                            "tensor %s has shape %s, but config.json makes it %s", tensor->name,
                            shape_text(&tensor->shape).text, shape_text(&bundle->shape).text);
        Tensor part = *tensor;
        if (!bundle->repeats) {
            part.shape = splits ? bundle->part_shape : (Shape){1, {0}};
            part.bytes /= bundle->parts.count;
        }
        for (size_t i = 0; i < bundle->parts.count; i++) {
            part.name = bundle->parts.items[i];
            VEC_PUSH(out, part);
            if (splits && part.data)
                part.data = (const char *)part.data + part.bytes;
        }
    }
    return ok;
}
