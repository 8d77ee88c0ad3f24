// The KV blocks: who holds each, which is reused next, and which can be found by its prefix key.
// The records of recurrent state are the blocks of a second pool.
//
// A hold ends in two phases. A sequence retires its blocks when it stops running, and releases them
// when the last step that names them has returned. Only then can they be written anew.
#pragma once

#include <stdbool.h>

#include "daemon/engine/prefix_key.h"

typedef struct Block {
    int holders;
    int users; // the holders that have not retired it
    bool findable;
    PrefixKey key;
    struct Block *next_in_bucket;
    struct Block *prev, *next; // in the free list
} Block;

typedef struct {
    Block *blocks;
    int count;
    int free;     // with no holder
    int draining; // with holders but no user: free once the steps in flight have returned
    int findable;
    Block *free_list; // next to be reused first
    // The findable blocks. The table has its full size from the start, so no step waits for it to
    // grow.
    Block **buckets;
    size_t bucket_mask;
} BlockPool;

enum { NO_BLOCK = -1 };

void pool_init(BlockPool *pool, int count);
void pool_clear(BlockPool *pool);

// Both start a hold. pool_take needs a free block, and forgets what that held.
int pool_take(BlockPool *pool);
void pool_share(BlockPool *pool, int id);

void pool_retire(BlockPool *pool, int id);
void pool_release(BlockPool *pool, int id);

// Makes a held block findable until it is reused, unless another held block has that key.
void pool_publish(BlockPool *pool, int id, const PrefixKey *key);
void pool_forget(BlockPool *pool, int id);
void pool_forget_all(BlockPool *pool);
int pool_find(const BlockPool *pool, const PrefixKey *key); // or NO_BLOCK
