package jobs

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/remotedram/remotedram/kvcache"
)

const promptBlocks, blockSize = 8, 40_000

func replicatedBlocks(ctx context.Context, r *run) (func(context.Context) error, error) {
	return r.cacheBlocks(ctx, "--replicas=all")
}

func unreplicatedBlocks(ctx context.Context, r *run) (func(context.Context) error, error) {
	return r.cacheBlocks(ctx, "--replicas=1")
}

// cacheBlocks stores more prompts than a KV cache holds. The last one must load whole at once. After the faults any block may be
// missing, but none may have other bytes.
func (r *run) cacheBlocks(ctx context.Context, replicas string) (func(context.Context) error, error) {
	const prompts = 12
	if err := r.setPolicy(ctx, "--mode=cache", "--quota=2MiB", replicas); err != nil {
		return nil, err
	}
	namespace := kvcache.Namespace{Model: fmt.Sprint("model", r.round), DType: "float16", BlockSize: 16}
	blocks, err := kvcache.New(r.Client, r.prefix, kvcache.Options{Namespace: namespace, Near: true, Timeout: time.Minute})
	if err != nil {
		return nil, err
	}
	defer blocks.Close()
	err = r.unlessFailedOver(func() error {
		for prompt := range prompts {
			if _, err := blocks.Store(ctx, nil, r.prompt(prompt)); err != nil {
				return errors.Join(errMiss, err)
			}
		}
		// The second load makes near copies, which the third may read.
		for range 3 {
			loaded, err := r.loadPrompt(ctx, blocks, prompts-1)
			if err != nil {
				return err
			} else if loaded < promptBlocks {
				return fmt.Errorf("%w: %d blocks of the last prompt were loaded", errMiss, loaded)
			}
		}
		return nil
	})
	return func(ctx context.Context) (failure error) {
		// This cache makes no near copies. One that was still on its way could arrive after the keys have been removed.
		blocks, err := kvcache.New(r.Client, r.prefix, kvcache.Options{Namespace: namespace, Timeout: time.Minute})
		if err != nil {
			return err
		}
		for prompt := range prompts {
			_, err := r.loadPrompt(ctx, blocks, prompt)
			failure = errors.Join(failure, err)
		}
		blocks.Close()
		return errors.Join(failure, r.removePolicy(ctx))
	}, err
}

// prompt returns the blocks of the prompt with a number.
func (r *run) prompt(number int) []kvcache.Block {
	blocks := make([]kvcache.Block, promptBlocks)
	for i := range blocks {
		blocks[i] = kvcache.Block{Hash: fmt.Append(nil, number, i), Parts: [][]byte{r.value(number*promptBlocks+i, blockSize)}}
	}
	return blocks
}

// loadPrompt checks the leading blocks that the cache has of a prompt, and returns how many they are.
func (r *run) loadPrompt(ctx context.Context, cache *kvcache.Cache, number int) (int, error) {
	blocks := r.prompt(number)
	for _, block := range blocks {
		clear(block.Parts[0])
	}
	loaded, _ := cache.Load(ctx, nil, blocks) // an error only says why there are no more
	for i, block := range blocks[:loaded] {
		if err := r.wantValue(fmt.Sprint("block ", i, " of prompt ", number), block.Parts[0], number*promptBlocks+i); err != nil {
			return loaded, err
		}
	}
	return loaded, nil
}
