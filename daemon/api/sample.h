// One sample of a generation: its tokens become text, and in a chat also reasoning and tool calls,
// and gather here until the next reply takes them.
#pragma once

#include "daemon/api/prompt.h"
#include "daemon/api/scores.h"

typedef struct {
    Rouse__ToolCall message;
    char id[40];
} CallMessage;

typedef struct {
    // All that most tokens touch, until a reply is made of them.
    int generated;
    bool is_plain;                        // it has no stop strings and no logprobs
    bool changed;                         // since the last reply, as are the tokens
    double first_token_at, last_token_at; // kept for the generation's metrics
    Tokens tokens;

    const Settings *settings;
    TextStream *stream;  // NULL without a tokenizer
    ReplyParser *parser; // NULL if all text is content
    bool has_called;

    // Since the last reply:
    size_t decoded; // of the tokens
    Text text;
    Scores scores;
    VEC(uint8_t) routes;

    // What the last reply pointed to:
    Rouse__SampleDelta delta;
    ReplyParts parts;
    VEC(CallMessage) calls;
    VEC(Rouse__ToolCall *) call_pointers;
} Sample;

void sample_init(Sample *sample, int index, const Prompt *prompt, const Settings *settings,
                 const ServedModel *model);
void sample_clear(Sample *sample); // does not look at the settings

// Takes one of the engine's outputs. Returns false if the sample has ended.
bool sample_add(Sample *sample, const Output *output);

// Empties the sample into its delta, which is valid until the next sample_add.
void sample_fill_delta(Sample *sample);
