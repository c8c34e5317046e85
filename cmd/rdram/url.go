package main

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"
)

const urlScheme = "rdram://"

// followURL points the connection at the address of an rdram://HOST:PORT/PATH, if it has one, and
// returns the path. Any other text is returned as it is.
func (c *connection) followURL(text string) (path string, isURL bool) {
	rest, isURL := strings.CutPrefix(text, urlScheme)
	if !isURL {
		return text, false
	}
	address, path, _ := strings.Cut(rest, "/")
	c.addresses = cmp.Or(address, c.addresses)
	return path, true
}

// prefixOf returns a prefix as it is, or follows a URL and returns its path as a folder.
func (c *connection) prefixOf(text string) string {
	prefix, isURL := c.followURL(text)
	if isURL {
		return asFolder(prefix)
	}
	return prefix
}

// refuseURLs keeps a command that takes keys from using a URL as one, in another cluster than the URL names.
func refuseURLs(command *cobra.Command) {
	for _, child := range command.Commands() {
		refuseURLs(child)
	}
	run := command.RunE
	command.RunE = func(command *cobra.Command, args []string) error {
		if slices.ContainsFunc(args, func(arg string) bool { return strings.HasPrefix(arg, urlScheme) }) {
			return usageError{errors.New("this command takes a key, and the node from --addr; only cp, backup and restore take a URL")}
		}
		return run(command, args)
	}
}

func isFolderKey(key string) bool { return key == "" || strings.HasSuffix(key, "/") }

func asFolder(key string) string {
	if isFolderKey(key) {
		return key
	}
	return key + "/"
}
