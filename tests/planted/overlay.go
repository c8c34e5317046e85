package main

import (
	"encoding/json"
	"fmt"
	"go/scanner"
	"go/token"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// writeOverlay writes the files that the bug changes into a scratch folder, and returns the path to give to the go
// command's -overlay flag.
func (b bug) writeOverlay(scratch string) (string, error) {
	sources, err := readPackage(b.dir)
	if err != nil {
		return "", err
	}
	replacements := map[string]string{}
	for _, e := range b.edits {
		path, err := e.apply(sources)
		if err != nil {
			return "", fmt.Errorf("in %s: %w", b.dir, err)
		}
		replacements[path] = filepath.Join(scratch, filepath.Base(path))
		if err := os.WriteFile(replacements[path], []byte(sources[path]), 0o600); err != nil {
			return "", err
		}
	}
	text, err := json.Marshal(map[string]any{"Replace": replacements})
	if err != nil {
		return "", err
	}
	overlay := filepath.Join(scratch, "overlay.json")
	return overlay, os.WriteFile(overlay, text, 0o600)
}

// readPackage returns the text of a package's Go files, other than its tests, by path.
func readPackage(dir string) (map[string]string, error) {
	paths, err := filepath.Glob(filepath.Join(dir, "*.go"))
	if err != nil {
		return nil, err
	}
	sources := map[string]string{}
	for _, path := range paths {
		if strings.HasSuffix(path, "_test.go") {
			continue
		}
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		sources[path] = string(text)
	}
	return sources, nil
}

// apply makes the edit in sources, and returns the path of the file that it changed.
func (e edit) apply(sources map[string]string) (string, error) {
	want, _ := tokenize(e.old)
	var matches []string
	var edited string
	for path, text := range sources {
		tokens, offsets := tokenize(text)
		for first := 0; first+len(want) <= len(tokens); first++ {
			last := first + len(want) - 1
			if slices.Equal(tokens[first:last+1], want) {
				matches = append(matches, path)
				edited = text[:offsets[first]] + e.new + text[offsets[last]+len(tokens[last]):]
			}
		}
	}
	if len(matches) != 1 {
		return "", fmt.Errorf("the snippet %#q must occur once, but occurs %d times %v", e.old, len(matches), matches)
	}
	sources[matches[0]] = edited
	return matches[0], nil
}

// tokenize returns the tokens of Go code, and the offset of each. It leaves out comments and semicolons.
func tokenize(code string) (tokens []string, offsets []int) {
	file := token.NewFileSet().AddFile("", -1, len(code))
	var s scanner.Scanner
	s.Init(file, []byte(code), nil, 0)
	for {
		position, kind, text := s.Scan()
		switch {
		case kind == token.EOF:
			return tokens, offsets
		case kind == token.SEMICOLON:
			continue
		case text == "":
			text = kind.String()
		}
		tokens = append(tokens, text)
		offsets = append(offsets, file.Offset(position))
	}
}
