package main

import (
	"cmp"
	"errors"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/protocol/zarrkey"
)

const urlScheme = "rdram://"

// followURL returns the path of an rdram://HOST:PORT/PATH, and points the connection at the URL's address if it has
// one. Any other text is returned as it is.
func (c *connection) followURL(text string) (path string, isURL bool) {
	rest, isURL := strings.CutPrefix(text, urlScheme)
	if !isURL {
		return text, false
	}
	address, path, _ := strings.Cut(rest, "/")
	c.addresses = cmp.Or(address, c.addresses)
	return path, true
}

// prefixOf reads an argument that is a prefix or a URL. It follows a URL, and returns its path with a closing slash.
func (c *connection) prefixOf(text string) string {
	prefix, isURL := c.followURL(text)
	if isURL {
		return zarrkey.Folder(prefix)
	}
	return prefix
}

// refuseURLs makes command and its subcommands refuse a URL as an argument. They would take it for a key, and use that
// key in the cluster of --addr instead of the cluster that the URL names.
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
