// Reference counts, the free list and the index of the prefix cache.
#include "daemon/engine/block_pool.h"

#include <assert.h>
#include <string.h>
#include <utlist.h>

#include "common/alloc.h"

void pool_init(BlockPool *pool, int count) {
    size_t buckets = 1;
    while (buckets < 2 * (size_t)count)
        buckets *= 2;
    *pool = (BlockPool){
        .blocks = NEW_ARRAY(Block, count),
        .count = count,
        .free = count,
        .buckets = NEW_ARRAY(Block *, buckets),
        .bucket_mask = buckets - 1,
    };
    for (int id = 0; id < count; id++)
        DL_APPEND(pool->free_list, &pool->blocks[id]);
}

void pool_clear(BlockPool *pool) {
    free(pool->blocks);
    free(pool->buckets);
    *pool = (BlockPool){0};
}

// The link that points at the block with this key, or the empty one that ends its bucket.
static Block **find_link(const BlockPool *pool, const PrefixKey *key) {
    Block **link = &pool->buckets[key->words[0] & pool->bucket_mask];
    while (*link && memcmp(&(*link)->key, key, sizeof *key) != 0)
        link = &(*link)->next_in_bucket;
    return link;
}

int pool_find(const BlockPool *pool, const PrefixKey *key) {
    const Block *block = *find_link(pool, key);
    return block ? (int)(block - pool->blocks) : NO_BLOCK;
}

void pool_forget(BlockPool *pool, int id) {
    Block *block = &pool->blocks[id];
    if (!block->findable)
        return;
    *find_link(pool, &block->key) = block->next_in_bucket;
    block->findable = false;
    pool->findable--;
}

void pool_forget_all(BlockPool *pool) {
    for (int id = 0; id < pool->count; id++)
        pool_forget(pool, id);
}

void pool_publish(BlockPool *pool, int id, const PrefixKey *key) {
    Block *block = &pool->blocks[id];
    assert(block->holders > 0 && !block->findable);
    const int twin = pool_find(pool, key);
    if (twin != NO_BLOCK) {
        if (pool->blocks[twin].holders > 0)
            return;
        // The held copy is the one that is safe from eviction. Sharing the free one for a moment
        // moves it to the front of the free list.
        pool_share(pool, twin);
        pool_forget(pool, twin);
        pool_retire(pool, twin);
        pool_release(pool, twin);
    }
    block->findable = true;
    pool->findable++;
    block->key = *key;
    block->next_in_bucket = NULL;
    *find_link(pool, key) = block;
}

int pool_take(BlockPool *pool) {
    assert(pool->free_list);
    const int id = (int)(pool->free_list - pool->blocks);
    pool_forget(pool, id);
    pool_share(pool, id);
    return id;
}

void pool_share(BlockPool *pool, int id) {
    Block *block = &pool->blocks[id];
    if (block->holders == 0) {
        DL_DELETE(pool->free_list, block);
        pool->free--;
    } else if (block->users == 0) {
        pool->draining--;
    }
    block->holders++;
    block->users++;
}

void pool_retire(BlockPool *pool, int id) {
    Block *block = &pool->blocks[id];
    assert(block->users > 0);
    if (--block->users == 0)
        pool->draining++;
}

void pool_release(BlockPool *pool, int id) {
    Block *block = &pool->blocks[id];
    assert(block->holders > block->users);
    if (--block->holders > 0)
        return;
    pool->draining--;
    pool->free++;
    // Blocks that nobody can find are reused first, and then the least recently used.
    if (block->findable)
        DL_APPEND(pool->free_list, block);
    else
        DL_PREPEND(pool->free_list, block);
}
