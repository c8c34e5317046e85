// Command arraytool lets the Python tests drive package chunk. It answers each
// line of JSON on standard input with one on standard output.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"log"
	"os"

	"github.com/remotedram/remotedram/client"
	"github.com/remotedram/remotedram/kvstore/chunk"
)

type request struct {
	// Verb is create, write or read.
	Verb, Path string
	Spec       chunk.Spec
	Codecs     []string
	Box        chunk.Box
	// Data is what to write, or as many bytes as to read.
	Data []byte
}

var codecs = map[string]chunk.Codec{"zstd": chunk.Zstd(3), "gzip": chunk.Gzip(5), "crc32c": chunk.CRC32C()}

func (r *request) run(ctx context.Context, c *client.Client) error {
	if r.Verb == "create" {
		for _, name := range r.Codecs {
			r.Spec.Codecs = append(r.Spec.Codecs, codecs[name])
		}
		_, err := chunk.Create(ctx, c, r.Path, r.Spec)
		return err
	}
	a, err := chunk.Open(ctx, c, r.Path)
	if err != nil {
		return err
	}
	if r.Verb == "write" {
		return chunk.Write(ctx, a, r.Box, r.Data)
	}
	return chunk.Read(ctx, a, r.Box, r.Data)
}

func main() {
	ctx := context.Background()
	c, err := client.Dial(ctx, os.Args[1])
	input, output := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	input.UseNumber()
	for err == nil {
		var r request
		err = input.Decode(&r)
		if err != nil {
			break
		}
		var failure string
		if err := r.run(ctx, c); err != nil {
			failure = err.Error()
		}
		err = output.Encode(map[string]any{"error": failure, "data": r.Data})
	}
	if !errors.Is(err, io.EOF) {
		log.Fatal(err)
	}
}
