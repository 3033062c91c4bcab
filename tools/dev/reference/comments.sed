# The headers have plain comments. This gives them Doxygen's marks, and keeps the numbers of the lines.
/NOLINT/s|//.*||
/^}.*\/\/ namespace/s|//.*||
1s|^// |/// @file\\ilinebr |
s|^( *)//( \|$)|\1///\2|
s|^( *[^ /].*  )// |\1///< |
