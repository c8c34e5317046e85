package parse

import (
	"fmt"
	"io"
	"iter"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// maxFile is far more than any settings file needs. It stops a wrong path, such as /dev/zero, from filling memory.
const maxFile = 4 << 20

// lineCleaner unifies line endings. It also drops the U+FEFF that is left inside a file which was concatenated from
// several, such as a bundle of certificates.
var lineCleaner = strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "")

// File returns the text of a small file in the same form whichever editor saved it. A byte-order mark selects UTF-16
// or UTF-8, and a file without one is taken as it is. In the result every line ends in "\n" and has no trailing spaces.
func File(path string) (string, error) {
	file, err := os.Open(ExpandHome(path))
	if err != nil {
		return "", err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if err != nil {
		return "", err
	}
	if len(data) > maxFile {
		return "", fmt.Errorf("%s is past the limit of 4 MiB for a file of settings", Quote(path))
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	if err != nil {
		return "", err
	}
	var text strings.Builder
	for line := range strings.Lines(lineCleaner.Replace(string(data))) {
		text.WriteString(strings.TrimRight(line, " \t\n") + "\n")
	}
	return text.String(), nil
}

// Lines yields the trimmed lines that are neither blank nor a # comment, with their line numbers, counted from 1.
func Lines(text string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		for i, line := range strings.Split(text, "\n") {
			line = strings.TrimSpace(line)
			if line != "" && line[0] != '#' && !yield(i+1, line) {
				return
			}
		}
	}
}

// HostFile reads the addresses in a file, which must have at least one. It skips comments and words such as
// slots=4, so an MPI hostfile works as it is.
func HostFile(path string) (addresses []string, err error) {
	text, err := File(path)
	if err != nil {
		return nil, err
	}
	for number, line := range Lines(text) {
		line, _, _ = strings.Cut(line, "#")
		for _, word := range List(line) {
			if strings.Contains(word, "=") {
				continue
			}
			address, err := Address(word)
			if err != nil {
				return nil, fmt.Errorf("line %d is not an address such as node1:7400", number)
			}
			addresses = append(addresses, address)
		}
	}
	if len(addresses) == 0 {
		return nil, fmt.Errorf("%s names no host", Quote(path))
	}
	return addresses, nil
}

// ExpandHome replaces a leading ~ with the user's home folder. A shell does not do that after --flag=, and nothing
// does it in a config file.
func ExpandHome(path string) string {
	if home, err := os.UserHomeDir(); err == nil && (path == "~" || strings.HasPrefix(path, "~/")) {
		return home + path[1:]
	}
	return path
}
