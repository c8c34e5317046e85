package parse

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
)

// Transports are the names that [Transport] returns.
var Transports = []string{"auto", "shm", "ucx", "grpc"}

// Transport reads the name of a path. An empty one is "auto".
func Transport(text string) (string, error) {
	name := cmp.Or(strings.ToLower(strings.TrimSpace(text)), "auto")
	if !slices.Contains(Transports, name) {
		return "", fmt.Errorf("transport %q is not auto, shm, ucx or grpc", text)
	}
	return name, nil
}
