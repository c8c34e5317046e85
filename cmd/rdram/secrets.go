package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/remotedram/remotedram/internal/auth"
	"github.com/remotedram/remotedram/internal/base/parse"
)

// newSecrets returns `rdram secrets`. Like `rdram token`, it works only on a local folder and needs no node. The folder
// is made absolute, so that the commands that it suggests work from anywhere.
func newSecrets() *cobra.Command {
	var hosts []string
	command := &cobra.Command{
		Use:   "secrets FOLDER",
		Short: "Make a cluster's certificates, key and first token",
		Long: "Make a cluster's secrets: a CA, certificates for nodes and for clients, the cluster's key and an admin token.\n" +
			"Give each node a copy, with --secrets. Nodes need neither ca.key nor admin.token.",
		Example: "  rdram secrets ~/rdram-secrets",
		Args:    cobra.ExactArgs(1),
	}
	flagOf(command, &hosts, func(text string) ([]string, error) {
		addresses, err := parse.Addresses(text)
		for _, address := range addresses {
			host, _, _ := net.SplitHostPort(address)
			hosts = append(hosts, host)
		}
		return hosts, err
	}, "hosts", "list", "", "host names for the nodes' certificate; only other tools, such as curl, need them")
	renew := command.Flags().Bool("renew", false, "replace only the certificates of nodes and clients, which last two years")
	command.RunE = action(func(_ context.Context, args []string) error {
		dir, err := filepath.Abs(parse.ExpandHome(args[0]))
		if args[0] == "" || err != nil {
			return usageError{errors.New("name a folder for the secrets")}
		}
		write, nextStep := auth.Create, fmt.Sprintf("On each node:  rdram serve --secrets %s ...\nAs the admin:  export RDRAM_TLS_CA=%s RDRAM_TOKEN_FILE=%s",
			quote(dir), quote(filepath.Join(dir, auth.CAFile)), quote(filepath.Join(dir, auth.AdminTokenFile)))
		if *renew {
			write, nextStep = auth.Renew, "Renewed. Copy node.pem and node.key to each node, and send it SIGHUP."
		}
		if err := write(dir, hosts); err != nil {
			return err
		}
		return printf("%v\n", nextStep)
	})
	return command
}

// newToken returns `rdram token`. It prints only the secret, so that its output can be redirected into a token file. The
// secret is stored nowhere else.
func newToken() *cobra.Command {
	var role auth.Role
	var prefix string
	command := &cobra.Command{
		Use:   "token FOLDER NAME",
		Short: "Add a token to a cluster's secrets, and print it",
		Long: "Add a token to the file `tokens` in a folder of secrets, and print it. The file gets only its digest.\n" +
			"To revoke one, delete its line. Nodes read the file again on SIGHUP.",
		Example: "  rdram token ~/rdram-secrets vision --role read-write --prefix vision/ >vision.token",
		Args:    cobra.ExactArgs(2),
	}
	flagOf(command, &role, auth.ParseRole, "role", "role", "read-only", "read-only, read-write or admin", auth.Roles...)
	flagOf(command, &prefix, nonEmpty, "prefix", "text", "", "only the keys that start with this (default: all)")
	command.RunE = action(func(_ context.Context, args []string) error {
		secret, err := auth.AddToken(parse.ExpandHome(args[0]), args[1], role, prefix)
		if err != nil {
			return err
		}
		// If the output was redirected to a new file, the shell has probably made it readable by everyone.
		if stat, err := os.Stdout.Stat(); err == nil && stat.Mode().IsRegular() && stat.Size() == 0 {
			_ = os.Stdout.Chmod(0o600)
		}
		return printf("%v\n", secret)
	})
	return command
}
