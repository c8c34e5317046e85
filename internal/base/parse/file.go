package parse

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"iter"
	"os"
	"strings"
	"unicode/utf16"
)

// maxFile is far more than any file of settings needs.
const maxFile = 4 << 20

// File returns a small text file's text, whatever editor saved it: with no byte-order mark, carriage returns or trailing spaces.
func File(path string) (string, error) {
	file, err := os.Open(ExpandHome(path))
	if err != nil {
		return "", err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFile+1))
	if err != nil {
		return "", err
	} else if len(data) > maxFile {
		return "", fmt.Errorf("%s is past the limit of 4 MiB for a file of settings", Quote(path))
	}
	var text strings.Builder
	for line := range strings.Lines(strings.NewReplacer("\r\n", "\n", "\r", "\n", "\ufeff", "").Replace(decode(data))) {
		text.WriteString(strings.TrimRight(line, " \t\n") + "\n")
	}
	return text.String(), nil
}

func decode(data []byte) string {
	for mark, order := range map[string]binary.ByteOrder{"\xff\xfe": binary.LittleEndian, "\xfe\xff": binary.BigEndian} {
		if bytes.HasPrefix(data, []byte(mark)) {
			units := make([]uint16, len(data)/2)
			_, _ = binary.Decode(data, order, units) // they fit
			return string(utf16.Decode(units))
		}
	}
	return string(data)
}

// Lines yields the trimmed lines that are neither blank nor a # comment, with their numbers.
func Lines(text string) iter.Seq2[int, string] {
	return func(yield func(int, string) bool) {
		for i, line := range strings.Split(text, "\n") {
			if line = strings.TrimSpace(line); line != "" && line[0] != '#' && !yield(i+1, line) {
				return
			}
		}
	}
}

// HostFile reads the addresses in a file. It passes over words such as MPI's slots=4.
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

// ExpandHome does what a shell does not after --flag=, or in a file.
func ExpandHome(path string) string {
	if home, err := os.UserHomeDir(); err == nil && (path == "~" || strings.HasPrefix(path, "~/")) {
		return home + path[1:]
	}
	return path
}
